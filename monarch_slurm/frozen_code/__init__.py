"""Makes a run read the user's code and configuration from the copy that its launch froze.

`launch/freeze.py` makes the copy, and `launch/source_files.py` chooses what goes into it.

Only the content of files comes from the copy. `__file__`, `sys.path[0]` and the working directory
stay the user's, so code finds its data, and leaves its output, where it always did. Running in a
copy of the tree would move that output, and would not freeze a file that is named by its full path.

`files`, `hooks` and `import_hooks` are also loaded into every `python` that the user's code starts,
which may be of another environment. So they import only the standard library and each other.
"""
