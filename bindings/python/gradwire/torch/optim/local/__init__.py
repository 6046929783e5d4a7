"""Local steps: each rank trains alone, and now and then the changes are averaged."""
