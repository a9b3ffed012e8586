"""What the commands do, without their options and their printing. Each has a file, or a folder, of its name.

No command imports another. What several share is in a module of its own, named by a noun.
"""
