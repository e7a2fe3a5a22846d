"""Made-up Ascend C projects of each family, and a made-up toolkit that compiles them."""
