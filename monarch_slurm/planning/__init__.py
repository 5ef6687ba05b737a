"""What a recipe needs of a GPU's memory and a node's, and the layout that fits. No torch."""
