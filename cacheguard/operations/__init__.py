"""What an operator sees and does: the dashboard, the command, the metrics and the toolbar's panel."""
