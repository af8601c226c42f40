"""The coordinator and the cluster. Nothing here knows of policies or claims."""
