"""Records a step once, and replays it fused or with any array library. It knows no rule."""
