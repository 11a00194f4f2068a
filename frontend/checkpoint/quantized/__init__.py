"""Reads the weights of checkpoints that are already quantized.

The configuration names a scheme (`schemes`), which says in what layout a matrix is stored
(`layouts`). The tensors of each matrix become one lazy float weight (`stored`), so binding treats
the checkpoint as any other. Last, those weights become constants and quant ops (`expansion`).
"""
