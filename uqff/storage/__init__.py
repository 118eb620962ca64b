"""Reading and writing bytes, with no knowledge of tensors.

To read, `locating` turns what a caller gave into a `Folder`, which opens each of its files as a
`Source` of byte ranges. The local kinds are in `folder` and `source`. The remote kinds are in
`web`, `hub` and `stores`, and are built on `remote`, `fetching`, `cache` and `http_client`.
`process` deals with forks, and with the limits on descriptors and threads.

To write, `staging` makes a set of files appear all together or not at all, and `journal` records
how much of a staged file is safe. Both use the system calls in `disk`.
"""
