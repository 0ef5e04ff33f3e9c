"""Records a function of arrays as passes over their elements, and the Python between those."""
