"""`State`: training state that outlives its workers, their nodes, and the job.

    commit() ──> a slot of memory ──> another node's slot ──> the directory
                 that the agent holds    in the background      at an interval

Workers do all the work, so one code path serves with and without a launcher. The agent imports
`holder` alone, so neither that nor this file may load torch.
"""
