"""Making a source plain: from a model as it was published to the one that transformers would load.

`plain` is the way in. The other modules each undo one kind of quirk, so that no target sees it.
"""
