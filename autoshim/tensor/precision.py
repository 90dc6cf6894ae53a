"""Op families that need special handling when an operand is a stand-in."""

import torch

from autoshim.ops.families import names

#: Ops that return sparse tensors for dense ones.
MAKING_SPARSE = names("_to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _spdiags")

#: Ops whose results share memory with their input, though their schemas do not say so.
UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes prims::as_strided")

#: Ops whose results depend on the format of a float, and so cannot be computed in a wider one.
BITWISE_IN_FLOATS = names("histc nextafter random view_copy")

#: Composites that are one kernel on other devices, so that only their result is rounded.
FUSED_ELSEWHERE = names("scaled_dot_product_attention linear")

#: Ops that refuse mixed dtypes, besides those in `validity`. A backend would not notice if the inner dtypes agree.
ONE_DTYPE = names("""
    convolution lerp index_put _index_put_impl index_add index_copy scatter scatter_add scatter_reduce masked_scatter
    put _prelu_kernel
""")

#: Ops that convert `CONVERTED_ARGUMENTS` to the dtype of the result before they compute.
CONVERTING = names("""
    add sub rsub eq ne lt le gt ge remainder fmod maximum minimum clamp clamp_min clamp_max hardtanh threshold where
    fill masked_fill index_fill scatter constant_pad_nd
""")
CONVERTED_ARGUMENTS = names("self other value min max min_val max_val")

#: Ops that only select and arrange values, which then need no rounding.
MOVING = names("""
    abs neg relu sign sgn floor ceil trunc max min amax amin maximum minimum clamp clamp_min clamp_max hardtanh
    threshold threshold_backward where fill zero masked_fill index_fill masked_select masked_scatter nan_to_num
    clone cat stack repeat flip roll tril triu constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d index index_select gather take embedding index_put _index_put_impl index_copy scatter sort topk
    slice_backward select_backward slice_scatter select_scatter max_pool2d_with_indices upsample_nearest1d
    upsample_nearest2d pixel_shuffle pixel_unshuffle im2col bernoulli
""")

#: Ops that copy elements without reading them as numbers, and so can run on the bits of a packed tensor.
COPYING = names("""
    clone _to_copy cat stack embedding index index_select gather zero fill index_copy index_put _index_put_impl
""")

#: Ops that depend only on where their operands lie in memory.
ABOUT_MEMORY = names("is_set_to _has_same_storage_numel _new_zeros_with_same_feature_meta record_stream")


def complex_dtype(real: torch.dtype) -> torch.dtype:
    """The dtype that the ops which make complex tensors give for this one."""
    return {torch.float16: torch.complex32, torch.float64: torch.complex128}.get(real, torch.complex64)
