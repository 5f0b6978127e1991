"""Every encoding of weights, described once: its block, and how a run of it decodes.

The Metal kernels, the C kernels and the reference back end are all built from these descriptions. The install reads
them to compile the C kernels, so this package imports only the standard library.
"""

from mlxglm.encodings import ggml, grouped
from mlxglm.encodings.kind import KINDS, Encoding, Kind

__all__ = ["KINDS", "Encoding", "Kind", "ggml", "grouped"]
