"""Starting and stopping what the job is made of: its roles' processes, its preflight and its finish hook."""
