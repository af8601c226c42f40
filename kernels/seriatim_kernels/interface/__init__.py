"""What a product is written with. The built-in products use nothing else."""
