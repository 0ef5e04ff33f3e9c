"""What an array, a dtype and a tree are, and which of them are refused."""
