"""Tell by experiment whether a region is what a vendor's kernel computes, and call that."""
