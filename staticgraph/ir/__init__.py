"""What a program is: blocks of ops over typed, write-once variables."""
