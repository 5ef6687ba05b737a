"""Restarts a script warm, by importing its packages in a standby process before it is needed.

Each worker records its imports (`recorder`), and hands the record to its agent. The agent keeps one
standby for each local rank (`standbys`), which repeats those imports under the same conditions and
then hides them (`replay`). When the standby has become a worker and the script asks for a package,
the conditions are compared, and the package is revealed. If they differ, the workers start cold.

A standby is a process of its own and not a fork, so ranks share no seeds, threads or files. No
module here may import torch.
"""
