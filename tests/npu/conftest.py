"""The tests in `simulated` need a simulated card: `scripts/simulate-npu A2 -m pytest tests/npu/simulated`."""

import os

collect_ignore = [] if "SIMULATED_SOC" in os.environ else ["simulated"]
