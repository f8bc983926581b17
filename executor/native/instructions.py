"""The words that a plan is made of. `machine.py` runs them; a plan needs no machine code of its own.

An address is two words, a register and a constant to add. Jump targets are word numbers.
"""

RETURN = 0
CALL = 1  # code, site, tasks, shares, count, then that many addresses: run this share's part of a kernel's tasks
FORK = 2  # target, shares, registers: run from the target on each share, each on its own copy of that many registers
SET = 3  # register, address, other register, factor: register = address + other * factor
LOAD = 4  # register, address, whether it is a bool and not an int64
STORE = 5  # register, address
JUMP_IF_LESS = 6  # register, address, target
FAIL = 7  # site, register with a number to report
PYTHON = 8  # site: call back into Python
POLL = 9  # let Python handle a pending signal, now and then
DIVIDE = 10  # register, divisor

# Registers. They are the first words of the arena, where Python can read them.
ZERO, ARENA, SHARE, SITE = range(4)
FIRST_FREE_REGISTER = 4

# Each share's part of the arena starts with a report of how it failed; scratch for kernels follows.
FAILED_SITE, FAILED_CHECK, FAILED_VALUE = range(3)
REPORT_BYTES = 64
