"""From a Plan to a Run: all that is settled before the guardian forks, and how processes are numbered."""
