"""Expert parallelism for transformers' MoE models."""

from eplb.integrations.transformers._checkpoint import (
    checkpoint_files as checkpoint_files,
    empty_model as empty_model,
    import_transformers as import_transformers,
)
from eplb.integrations.transformers._experts import expert_counts as expert_counts, experts_modules as experts_modules
from eplb.integrations.transformers._parallel import load, parallelize

# Public. The other names above are for eplb's own packages.
__all__ = ["load", "parallelize"]
