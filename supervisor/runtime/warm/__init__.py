"""Starting processes from a template: the supervisor's side of `inside/warm`."""
