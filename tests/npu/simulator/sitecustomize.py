"""Python runs this at start-up if its folder is on PYTHONPATH, so child processes get the simulated device too."""

import ascend_simulator

ascend_simulator.install()
