"""Variables as shells, env files and orchestrators leave them."""

from dataclasses import fields

import pytest

from aqworker import App, ImproperlyConfigured, Queue, Settings
from aqworker.config import environment
from aqworker.config.routes import Route


@pytest.fixture
def read(monkeypatch):
    def read(setting, text):
        monkeypatch.setenv(f"AQWORKER_{setting.upper()}", text)
        return getattr(Settings.load({}), setting)

    return read


def test_every_setting_reads_the_same_in_quotes_and_before_a_comment(read, monkeypatch):
    samples = ["redis://:pw@cache/1", "os:getcwd", "a=b", "2048", "yes", "json", "asyncio"]
    samples += ["postgresql://u:pw@db/shop"]
    layouts = ['"{}"', "'{}'", " {} \r", "{} # it's a note", '"{}"\t#note\r', "\u201c{}\u201d"]
    for field in fields(Settings):
        for sample in samples:
            try:
                clean = getattr(Settings(**{field.name: sample}), field.name)
            except ImproperlyConfigured:
                continue
            for layout in layouts:
                assert read(field.name, layout.format(sample)) == clean, (field.name, layout)
            break
        else:
            pytest.fail(f"add a sample for {field.name}")
        monkeypatch.undo()


def test_a_url_from_a_variable_of_the_applications_own_may_keep_its_quotes():
    assert (
        App(broker='"redis://cache/1"\r').conf.broker == App(broker="redis://cache/1").conf.broker
    )


@pytest.mark.parametrize(
    "text",
    [
        *('["a","b"]', "['a', 'b']", "('a', 'b',)", "[a,b]", "{a, b}", " a , b ,", "a\nb\n"),
        *('"a","b"', '"a,b"', """'["a", "b"]'""", '"["a","b"]"', '["a", "b"]  # both'),
    ],
)
def test_a_list_may_be_written_with_commas_or_as_json_or_python(read, text):
    assert read("task_queues", text) == (Queue("a"), Queue("b"))
    assert read("imports", text) == ("a", "b")


def test_json_can_say_what_commas_cannot(read):
    text = '["a b", "c,d #1", {"name": "e", "priorities": 3}]'
    assert read("task_queues", text) == (Queue("a b"), Queue("c,d #1"), Queue("e", 3))
    text = '{"a.*": {"queue": null, "priority": 2}}'
    assert read("task_routes", text) == {"a.*": Route(None, 2)}
    assert read("worker_autoscale", "[10, 3]") == (10, 3)
    urls = read("broker_url", '["amqp://a", "amqp://b"]')
    assert urls == "amqp://a;amqp://b"


@pytest.mark.parametrize(
    "text", ["a.*=x, b.[12] = y", '{"a.*": "x", "b.[12]": "y"}', "{'a.*': 'x', 'b.[12]': 'y'}"]
)
def test_routes_may_be_written_as_pairs_or_as_a_dict(read, text):
    assert read("task_routes", text) == {"a.*": Route("x"), "b.[12]": Route("y")}


@pytest.mark.parametrize(
    ("setting", "text", "advice"),
    [
        *(("task_queues", each, "with commas") for each in ("a b", "a;b", '["a","b"', "a,b]")),
        ("task_queues", '{"name": "a", "priorities": 3}', "must be a list"),
        ("task_routes", "a.*=x b.*=y", "with commas"),
        *(("task_routes", each, r"mail\.\*=mail") for each in ("a.*:x", "{a.*: x}", "a.*=")),
        ("result_expires", "1M", "minutes or months"),
        ("result_expires", "None", "must be a duration"),
        ("task_default_queue", "null", "must be a str"),
        ("broker_url", "None", "must start with redis://"),
        ("broker_url", '"redis://:hunter2@cache', "quote at one end"),
        ("broker_url", "amqp://u:hunter2@mq/shop'", "quote at one end"),
        ("broker_url", "redis://:123 #hunter2@cache", "# as %23"),
        *(
            ("broker_url", each, "not expanded")
            for each in (
                *("${REDIS_URL}", "$REDIS_URL", "$(REDIS_URL)", "{{ .Values.redis }}"),
                *("redis://:hunter2@${HOST:-cache}", "redis://:$REDIS_PASSWORD@cache"),
                "sqlite:///$HOME/queue.db",
            )
        ),
        ("task_queues", "a,$QUEUE", "not expanded"),
    ],
)
def test_what_could_be_misread_is_refused_with_what_to_write(read, setting, text, advice):
    with pytest.raises(
        ImproperlyConfigured, match=f"AQWORKER_{setting.upper()} .*{advice}"
    ) as caught:
        read(setting, text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("password", ["pa$$word", "$ecret", "$ECRET", "it's", 'a"b', "a{b}"])
def test_a_password_is_not_taken_for_a_placeholder_or_a_quote(read, password):
    assert read("broker_url", f"redis://:{password}@cache") == f"redis://:{password}@cache"


@pytest.mark.parametrize("text", ["", " ", '""', "''\r", "# later", "None", "null # for now"])
def test_nothing_leaves_a_setting_unset(read, text):
    for setting in ("worker_state_db", "task_time_limit", "task_queues", "task_routes", "imports"):
        assert read(setting, text) in (None, ())


def test_quotes_keep_what_would_be_a_comment_or_nothing(read):
    assert read("worker_state_db", '"state #1.db"') == "state #1.db"
    assert read("task_default_queue", '"none"') == "none"


def test_a_name_counts_in_any_case_and_capitals_win(monkeypatch):
    monkeypatch.setenv("AQWORKER_NAMESPACE", "upper")
    monkeypatch.setenv("aqworker_namespace", "lower")
    monkeypatch.setenv("aqworker_dashboard_token", "#sesame")
    assert App().conf.namespace == "upper"
    assert environment.variable("DASHBOARD_TOKEN") == "#sesame"


def test_a_comment_ends_with_its_line(read):
    assert read("task_queues", "# ours\na # it's first\nb #\nc #last") == tuple(map(Queue, "abc"))


def test_no_comment_is_taken_off_a_token(monkeypatch):
    monkeypatch.setenv("AQWORKER_DASHBOARD_TOKEN", "abc #def0123456789abcdef")
    assert environment.variable("DASHBOARD_TOKEN") == "abc #def0123456789abcdef"


def test_brackets_are_dropped_only_if_they_enclose_the_whole_list(read):
    assert read("task_routes", "[ab]*=q[1]") == {"[ab]*": Route("q[1]")}
    assert read("task_routes", "[[ab]*=q[1]]") == {"[ab]*": Route("q[1]")}


@pytest.mark.parametrize("text", ["--5", "-+5", "+-5", "- -5s"])
def test_a_duration_has_at_most_one_sign(read, text):
    with pytest.raises(ImproperlyConfigured, match="must be a duration"):
        read("result_expires", text)
