"""A supervisor in a pod. It needs no operator, and no rights to the API."""
