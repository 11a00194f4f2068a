import pytest
from meshwright.base.errors import MeshwrightError
from meshwright.base.files import decode, read_bytes
from meshwright.frontend.sources import decode_ir


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_encoding_gives_the_same_text(encoding, newline):
    assert decode(f"// é{newline}x{newline}".encode(encoding)) == "// é\nx\n"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_byte_that_is_not_utf8_is_placed(mark):
    with pytest.raises(MeshwrightError, match=r"m\.mlir:3: error: this is not UTF-8"):
        decode_ir(mark + b"// a\n\n\xe9", "m.mlir")


def test_a_git_lfs_pointer_is_named(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(MeshwrightError, match=r"m\.onnx: error: it is a git-lfs pointer"):
        read_bytes(path, "the model")
