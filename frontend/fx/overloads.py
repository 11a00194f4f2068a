"""The overloads that a converter serves when it is registered for a whole ATen op.

torch adds overloads whose arguments mean something else, so one that is not listed has no
converter until someone has compared the two.
"""

from __future__ import annotations

from typing import Final

_OPS_BY_OVERLOAD: Final = {
    "correction": "std std_mean var var_mean",
    "deprecated": "_convolution",
    "device": "to",
    "dim": "all any mean squeeze squeeze_copy std std_mean var var_mean",
    "dim_int": "prod",
    "dim_IntList": "count_nonzero sum",
    "dims": "all any squeeze squeeze_copy",
    "dtype": "addmm baddbmm bmm mm to view view_copy",
    "dtype_layout": "to",
    "indexing": "meshgrid",
    "input": "conv_transpose2d conv_transpose3d",
    "int": "log_softmax moveaxis movedim select select_copy softmax sym_size transpose "
    "transpose_copy unbind unbind_copy unflatten",
    "int_Scalar": "index_fill",
    "int_Tensor": "index_fill",
    "intlist": "moveaxis movedim",
    "m": "eye",
    "memory_format": "empty",
    "other": "to",
    "padding": "conv1d conv2d conv3d",
    "reduce": "scatter",
    "Scalar": "__and__ __or__ __xor__ add bitwise_and bitwise_or bitwise_xor div divide eq fill "
    "floor_divide fmod ge greater greater_equal gt le lerp less less_equal lt "
    "masked_fill mul multiply ne norm not_equal pow remainder rsub sub subtract "
    "true_divide",
    "Scalar_mode": "div divide",
    "Scalar_Other": "xlogy",
    "Scalar_Self": "xlogy",
    "Scalar_Tensor": "bitwise_and bitwise_or bitwise_xor remainder",
    "ScalarOpt_dim": "norm",
    "ScalarOpt_dim_dtype": "norm",
    "ScalarOpt_dtype": "norm",
    "sizes": "split",
    "src": "scatter",
    "stable": "argsort sort",
    "start": "arange",
    "start_step": "arange",
    "Tensor": "__and__ __or__ __xor__ add bitwise_and bitwise_or bitwise_xor clamp clamp_max "
    "clamp_min clip div divide eq fill floor_divide fmod ge greater greater_equal gt "
    "le lerp less less_equal lt masked_fill mul multiply narrow ne not_equal pow "
    "remainder rsub slice slice_copy split split_copy sub subtract true_divide "
    "unsafe_split xlogy",
    "Tensor_mode": "div divide",
    "Tensor_Scalar": "pow",
    "Tensor_Tensor": "pow",
    "two": "scatter_reduce",
    "using_ints": "flatten",
    "value": "scatter",
    "value_reduce": "scatter",
    "vec": "_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d "
    "upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d upsample_trilinear3d",
}


def is_served(op: str, overload: str) -> bool:
    return overload in ("", "default") or op in _OPS_BY_OVERLOAD.get(overload, "").split()
