"""Prints notifyd/model/columns.py, from the SQLAlchemy models. `make generate` runs this."""

from sqlalchemy import create_mock_engine

from notifyd.store.models import Audit, Queue, Use

_HEAD = '''\
"""Lists of columns. `make generate` writes this file from store/models.py, so change that and not this.

They are kept here so that neither the daemon nor an application has to load SQLAlchemy to know them.
"""
'''


def _used_for(use: Use) -> list[str]:
    return [column.name for column in Queue.__table__.columns if use in column.info.get("use", Use(0))]


def _tuple(name: str, meaning: str, names: list[str]) -> str:
    return f"{name} = (\n" + "".join(f'    "{each}",\n' for each in names) + f')\n"""{meaning}"""\n'


def source() -> str:
    dialect = create_mock_engine("postgresql+psycopg://", print).dialect
    types = {name: Queue.__table__.columns[name].type.compile(dialect).lower() for name in _used_for(Use.WRITTEN)}
    written = "WRITTEN = {\n" + "".join(f'    "{name}": "{kind}",\n' for name, kind in types.items()) + "}\n"
    shared = [column.name for column in Audit.__table__.columns if column.name in Queue.__table__.columns]
    return "\n".join(
        [
            _HEAD,
            written + '"""What an application may write, with the type."""\n',
            _tuple("CONTENT", "What the mail is built from.", _used_for(Use.IN_MAIL)),
            _tuple("PURGED", "What janitor.body_retention empties.", _used_for(Use.PURGED)),
            _tuple("COPIED", "What `notifyd retry` copies to the new row.", _used_for(Use.COPIED)),
            _tuple("ARCHIVED", "What the janitor moves to the audit table.", shared),
        ]
    )


if __name__ == "__main__":
    print(source(), end="")
