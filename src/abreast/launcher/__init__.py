"""Starting workers, on torch's elastic agent."""
