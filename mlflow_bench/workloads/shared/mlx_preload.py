"""For `preload`: importing this imports the slow part of mlx-lm's imports, but not MLX.

MLX has to wait for the trial. Its BLAS is chosen first, and its threads and its GPU would not survive a fork.
"""

import os
from contextlib import suppress

from mlflow_bench.workloads.shared.mlx_runtime import torch_hidden

os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # As mlx-lm does, or transformers says that torch is missing.
with torch_hidden():
    from huggingface_hub import snapshot_download  # noqa: F401
    from transformers import AutoTokenizer, PreTrainedTokenizer, PreTrainedTokenizerFast  # noqa: F401
with suppress(ImportError):  # mlx-lm's trainer draws with it.
    import rich.panel
    import rich.progress  # noqa: F401
