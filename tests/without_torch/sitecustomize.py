"""The processes that tests start run without torch: users need none, and transformers is slow to import it."""

import sys

sys.modules["torch"] = None
