"""The SQL that brings a database to the schema's present version."""

from importlib import resources

VERSION = 1
"""Each version is a folder here, whose files are applied in the order of their names."""

_LOCK = int.from_bytes(b"aqworker")

_FRAME = """\
-- Brings the schema aqworker to version {version}, and does nothing if it is there already.
DO $aqworker$
DECLARE
    installed integer := 0;
BEGIN
    PERFORM pg_advisory_xact_lock({lock});
    IF EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('aqworker', 'migrations'))
    THEN
        SELECT coalesce(max(version), 0) INTO installed FROM aqworker.migrations;
    END IF;
{steps}END
$aqworker$;
"""
_STEP = """
    IF installed < {version} THEN
        EXECUTE $version$
{statements}
        $version$;
        INSERT INTO aqworker.migrations (version) VALUES ({version});
    END IF;
"""


def script() -> str:
    """Return one statement, so that it is atomic and any client can run it.

    It changes no setting, since it may run in the transaction of another tool's migration.
    """
    versions = range(1, VERSION + 1)
    steps = (_STEP.format(version=each, statements=statements_of(each)) for each in versions)
    return _FRAME.format(version=VERSION, lock=_LOCK, steps="".join(steps))


def statements_of(version: int) -> str:
    folder = resources.files(__package__) / f"v{version}"
    files = sorted(folder.iterdir(), key=lambda file: file.name)
    return "\n".join(file.read_text("utf-8") for file in files if file.name.endswith(".sql"))
