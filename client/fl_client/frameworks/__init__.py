"""One module or folder for each framework. Each is imported only when a task uses it."""
