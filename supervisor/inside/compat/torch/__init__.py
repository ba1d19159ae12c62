"""Private APIs of PyTorch. These modules never import it: they use the copy that the script has loaded."""
