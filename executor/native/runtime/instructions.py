"""The words that a plan is made of. `machine.py` runs them; a plan needs no machine code of its own.

An address is two words, a register and a constant to add. A jump's distance counts words from the next instruction.
"""

RETURN = 0
CALL = 1  # code, site, tasks, count, then that many addresses: run a kernel's tasks; if 0, those of the claimed piece
# whether a signal may end the run meanwhile, a number that is positive if other threads are worth waking, registers:
FORK = 2  # run each share from the CLAIM after the next jump, on its own copy of that many registers
SET = 3  # register, address, other register, factor: register = address + other * factor
LOAD = 4  # register, address, whether it is a bool and not an int64
STORE = 5  # register, address
JUMP_IF_LESS = 6  # register, address, distance
FAIL = 7  # site, register with a number to report
PYTHON = 8  # site: call back into Python
POLL = 9  # let Python handle a pending signal, now and then; if one has raised, return on every thread
# shares, pieces, the number of each share's first piece and then `pieces`, each piece's first task and then `tasks`:
CLAIM = 10  # take a piece that no share has taken, or return
ENTER = 11  # site, the address of a subroutine's words
LEAVE = 12

JUMP_WORDS = 5

# Registers. They are the first words of the arena, where Python can read them.
ZERO, ARENA = range(2)
SITE, REGISTERS = range(2, 4)  # set by PYTHON: its site, and the address of the registers or the copy that it has
SHARE, PIECE, START, STOP = range(4, 8)  # set by CLAIM, in a copy; the piece is the tasks from START up to STOP
TILE = 8
IS_INTERRUPTED = 9  # never read from a copy
CALLER = 10  # in a subroutine the site that entered it, which a CALL adds to its own; elsewhere 0
FIRST_FREE_REGISTER = 11

# Each share's part of the arena starts with a report: how it failed, and how many of its pieces are taken.
# Scratch for kernels follows.
FAILED_PIECE, FAILED_SITE, FAILED_STATUS, FAILED_VALUE, TAKEN = range(5)
REPORT_BYTES = 64
