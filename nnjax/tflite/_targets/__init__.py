"""What each runtime computes correctly, and the passes that rewrite a file into those forms."""

from typing import Literal, get_args

Target = Literal["litert", "micro"]
TARGETS = get_args(Target)
RUNTIMES = {"litert": "LiteRT", "micro": "TFLite Micro"}
