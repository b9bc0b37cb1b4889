"""What a process needs from its operating system: folders, private files, memory and clocks.

Each file stands alone, so read them in any order.
"""
