"""Workers' output, when flags ask for log files: pipes to files, and files to the console.

    worker --pipe--> a thread for each stream --> log file --> the console's thread --> console

The file is the console's buffer. A slow console therefore holds up no worker, loses no line and
takes no memory, and the keeper's own thread never waits for it.
"""
