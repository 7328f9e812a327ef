"""Walking nested containers of tensors with torch's pytree, which knows the classes that libraries register with it.

torch offers these helpers only under a private name, so this is the one module that imports it.
"""

from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]
