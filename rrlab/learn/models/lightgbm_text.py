"""Read the trees of a LightGBM model from its text format, which takes a third of the time of `Booster.dump_model`."""

from rrlab.routers.gbm import GbmTree

CATEGORICAL_SPLIT_FLAG = 1  # in `decision_type`
BITSET_WORD_BITS = 32

type TreeFields = dict[str, list[str]]


def parse_trees(model_text: str) -> list[GbmTree]:
    """Return the trees in the result of `Booster.model_to_string`. The model's inputs must be bin indices."""
    blocks = model_text.partition("\nend of trees")[0].split("\nTree=")[1:]
    trees = []
    for block in blocks:
        lines = (line.partition("=") for line in block.splitlines())
        fields = {name: values.split() for name, _, values in lines}
        trees.append(_build_subtree(fields, 0 if fields["split_feature"] else ~0))
    return trees


def _build_subtree(fields: TreeFields, node_index: int) -> GbmTree:
    """Return the subtree at `node_index`. A negative index is the bitwise complement of a leaf's."""
    if node_index < 0:
        return float(fields["leaf_value"][~node_index])
    threshold = int(float(fields["threshold"][node_index]))
    is_categorical = int(fields["decision_type"][node_index]) & CATEGORICAL_SPLIT_FLAG
    return [
        int(fields["split_feature"][node_index]),
        _list_categories(fields, threshold) if is_categorical else threshold,
        _build_subtree(fields, int(fields["left_child"][node_index])),
        _build_subtree(fields, int(fields["right_child"][node_index])),
    ]


def _list_categories(fields: TreeFields, bitset_index: int) -> list[int]:
    start, end = map(int, fields["cat_boundaries"][bitset_index : bitset_index + 2])
    words = fields["cat_threshold"][start:end]
    bitset = sum(int(word) << (BITSET_WORD_BITS * index) for index, word in enumerate(words))
    return [category for category in range(bitset.bit_length()) if bitset >> category & 1]
