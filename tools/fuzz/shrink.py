"""Making a failing script smaller while it keeps failing in the same way."""

import re
from dataclasses import replace

from tools.fuzz.script import Settings, Statement, names_in


def shrink(script, still_fails):
    """Greedy: take each simplification that keeps the failure, until a whole round finds none."""
    position, is_improved = 0, False
    while True:
        candidates = list(_simpler(script))
        if position >= len(candidates):
            if not is_improved:
                return script
            position, is_improved = 0, False
        elif (candidate := candidates[position].without_dead_code()) != script and still_fails(candidate):
            script, is_improved = candidate, True
        else:
            position += 1


def _simpler(script):
    settings = script.settings
    for field, plain in Settings(runs=1, sizes=settings.sizes)._asdict().items():
        yield replace(script, settings=settings._replace(**{field: plain}))
    for i in range(len(settings.sizes)) if len(settings.sizes) > 1 else ():
        yield replace(script, settings=settings._replace(sizes=settings.sizes[:i] + settings.sizes[i + 1 :]))
    for i in range(len(script.fetches)):
        yield replace(script, fetches=script.fetches[:i] + script.fetches[i + 1 :])
    values = {value.name: value for value in _values(script.statements)}
    outer = {value for statement in script.statements for value in statement.targets}
    for statement in script.statements:
        for target in set(statement.targets) & set(script.fetches) if not statement.is_update else ():
            for operand in (values[name] for name in names_in(statement.expression) if values[name] in outer):
                yield replace(script, fetches=tuple(operand if y == target else y for y in script.fetches))
    for statements, declarations in _edits(script.statements, values):
        yield replace(script, statements=(*declarations, *statements))


def _values(statements):
    for statement in statements:
        yield from statement.targets
        for body in statement.bodies:
            yield from (*body.parameters, *_values(body.statements))


def _edits(statements, values):
    """The statements with one dropped, fed or bypassed, last first, and the declarations that this needs."""
    for i, statement in reversed(list(enumerate(statements))):
        before, after = statements[:i], statements[i + 1 :]
        if statement.is_update:
            yield before + after, ()
            continue
        if re.match(r"inputs\.(feed|state|constant)", statement.expression):
            continue
        for kind in ("normal", "special"):
            feeds = [f"inputs.feed({y.name[1:]}, {y.shape}, {y.dtype!r}, {kind!r})" for y in statement.targets]
            yield before + after, tuple(Statement((y,), feed) for y, feed in zip(statement.targets, feeds))
        for name in dict.fromkeys(names_in(statement.expression)):
            if [values[name][1:]] == [y[1:] for y in statement.targets] and statement.expression != name:
                yield (*before, Statement(statement.targets, name), *after), ()
        for j, body in enumerate(statement.bodies):
            for inner, declarations in _edits(body.statements, values):
                bodies = (*statement.bodies[:j], replace(body, statements=inner), *statement.bodies[j + 1 :])
                yield (*before, replace(statement, bodies=bodies), *after), declarations
