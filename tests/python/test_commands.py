"""Commands between this process and another one."""

import gc
import queue
import weakref

import pytest
from processes import PATIENCE, job_settings

LIMIT = 16 << 20

ECHO = """
    def handle(command):
        header = f"{command.role.name} {command.rank} {command.command} "
        command.reply(header.encode() + command.body)
"""


@pytest.fixture
def pair(pslite, script):
    """Starts two joint nodes: rank 0 in this process, and rank 1 in a script that defines `handle`.
    The script then ends, so its node handles the commands while it finishes at exit."""
    nodes = []

    def start(code, last_line="node.serve_commands(handle)"):
        settings = job_settings(2)
        code = f"\n    node = pslite.start(){code}\n    {last_line}\n    print('serving')"
        process = script(code, PSLITE_RANK=1, **settings)
        nodes.append(pslite.start(PSLITE_RANK=0, **settings))
        process.expect("serving")
        return nodes[-1], process

    yield start
    for node in nodes:
        node.leave()


def test_a_command_reaches_one_rank_and_its_reply_comes_back(pslite, pair):
    node, process = pair(ECHO)
    for body in b"", b"a\0b", bytearray(b"\xff"), memoryview(bytes(1 << 20)):
        replies = node.send_command(-7, body, rank=1).wait(PATIENCE)
        assert replies == [pslite.Reply(pslite.Role.SERVER, 1, b"WORKER 0 -7 " + body)]
    node.finish()
    assert process.end() == ""


def test_the_replies_of_a_role_are_sorted_by_rank(pslite, pair):
    node, _ = pair(ECHO)
    commands, completed = queue.Queue(), queue.Queue()
    node.serve_commands(commands.put)
    roles = pslite.Role.SERVER | pslite.Role.WORKER
    ticket = node.send_command(1, roles=roles, callback=completed.put)
    node.send_command(2, rank=1).wait(PATIENCE)  # so rank 1 has replied to the first command too
    assert not ticket.done()
    commands.get(timeout=PATIENCE).reply(b"late")
    assert completed.get(timeout=PATIENCE) is ticket
    node.finish()
    worker = pslite.Role.WORKER
    assert ticket.wait() == [(worker, 0, b"late"), (worker, 1, b"WORKER 0 1 ")]


def test_a_command_waits_for_the_handler_of_its_application(pair):
    node, _ = pair(ECHO)
    node.serve_commands(lambda command: command.reply(b"first"))
    ticket = node.send_command(0, rank=0, app=5)
    with pytest.raises(TimeoutError):
        ticket.wait(0.1)
    node.serve_commands(lambda command: command.reply(b"second"), app=5)
    assert ticket.wait(PATIENCE)[0].body == b"second"


def test_a_handlers_failure_is_the_senders_exception(pslite, pair):
    node, process = pair(
        f"""
    def handle(command):
        exec(command.body, {{"command": command, "node": node, "LIMIT": {LIMIT}}})
    """
    )
    assert process.is_still_running(0.3)  # by now its node is finishing
    for code, message in [
        (b"1 / 0", "ZeroDivisionError"),
        (b"raise SystemExit(3)", "SystemExit: 3"),
        (b"command.reject('not today')", "not today"),
        (b"del command", "dropped the command"),
        (b"command.reply('text')", "bytes-like"),
        (b"command.reply(bytes(LIMIT + 1))", "the limit is"),
        (b"node.finish()", "a handler can't end"),
        (b"node.send_command(0, rank=0).wait()", "needed to end the wait"),
    ]:
        with pytest.raises(pslite.Error, match=message) as failure:
            node.send_command(0, code, rank=1).wait(PATIENCE)
        assert (failure.value.status, failure.value.fates) == ("REJECTED", None)
    node.serve_commands(lambda command: command.reply())
    assert node.send_command(0, b"command.reply(b'ok')", rank=1).wait(PATIENCE)[0].body == b"ok"
    node.finish()
    assert process.end().count("the command handler of application 0 failed") == 6


def test_a_failed_command_keeps_the_replies_that_arrived(pslite, pair):
    node, _ = pair(ECHO)
    node.serve_commands(lambda command: command.reject("busy"))
    ticket = node.send_command(3)
    with pytest.raises(pslite.Error, match="busy"):
        ticket.wait(PATIENCE)
    assert [reply.rank for reply in ticket.replies] == [1]


def test_a_handler_may_send_a_command_while_its_node_finishes(pair):
    node, process = pair(
        """
    def handle(command):
        forward = lambda ticket: command.reply(ticket.wait()[0].body)
        node.send_command(0, command.body, rank=0, callback=forward)
    """
    )
    node.serve_commands(lambda command: command.reply(command.body * 2))
    assert process.is_still_running(0.3)
    assert node.send_command(0, b"ab", rank=1).wait(PATIENCE)[0].body == b"abab"
    node.finish()
    assert process.end() == ""


def test_a_command_fails_if_its_node_finishes_without_a_handler(pslite, pair):
    node, process = pair("", last_line="pass")
    node.send_command(4, rank=1)
    with pytest.raises(pslite.Error, match="command 4") as failure:
        node.finish()
    assert failure.value.status == "FINISHED"
    assert process.end() == ""


def test_a_command_fails_if_its_node_is_lost(pslite, pair):
    node, _ = pair("\n    handle = lambda command: os._exit(1)")
    with pytest.raises(pslite.Error) as failure:
        node.send_command(0, rank=1).wait(PATIENCE)
    assert failure.value.status == "PEER_LOST"


def test_a_cancel_or_the_nodes_end_completes_a_command(pslite, pair):
    node, _ = pair("\n    kept = []; handle = kept.append")
    cancelled, abandoned = node.send_command(0, rank=1), node.send_command(1, rank=1)
    cancelled.cancel()
    with pytest.raises(pslite.Error) as failure:
        cancelled.wait(PATIENCE)
    assert failure.value.status == "CANCELLED"
    node.leave()
    with pytest.raises(pslite.Error):
        abandoned.wait(0)


def test_a_command_is_answered_once_and_may_outlive_its_node(pslite, start_job):
    (node,) = start_job()
    commands = queue.Queue()

    def handle(command):
        commands.put(command)

    alive = weakref.ref(handle)
    node.serve_commands(handle)
    del handle
    gc.collect()
    node.send_command(0), node.send_command(1, b"kept")
    answered, kept = commands.get(timeout=PATIENCE), commands.get(timeout=PATIENCE)
    answered.reply()
    for again in answered.reply, lambda: answered.reject("no"):
        with pytest.raises(pslite.Error, match="answered already"):
            again()
    node.leave()
    with pytest.raises(pslite.Error, match="has finished"):
        kept.reply()
    assert (kept.command, kept.body) == (1, b"kept")
    assert alive() is None


def test_a_mistake_is_named_and_no_command_is_sent(pslite, start_job):
    (node,) = start_job()
    seen = []
    node.serve_commands(seen.append)
    for kind, text, mistake in [
        (TypeError, "bytes-like", {"body": "text"}),
        (OverflowError, "integer", {"command": 2**31}),
        (ValueError, "`rank` is -1", {"rank": -1}),
        (ValueError, "`app` is -1", {"app": -1}),
        (TypeError, "`callback`", {"callback": 1}),
        (pslite.Error, "no server 1", {"rank": 1, "callback": print}),
        (pslite.Error, "several roles", {"roles": pslite.Role(6), "rank": 0}),
        (pslite.Error, "the limit is", {"body": bytes(LIMIT + 1)}),
    ]:
        with pytest.raises(kind, match=text):
            node.send_command(**{"command": 0, **mistake})
    with pytest.raises(pslite.Error, match="has a handler already"):
        node.serve_commands(print)
    with pytest.raises(TypeError, match="`handler`"):
        node.serve_commands(None, app=1)
    node.finish(PATIENCE)
    assert not seen


def test_a_forked_child_cannot_send_or_answer_commands(script):
    output = script(
        """
        import queue
        with pslite.start() as node:
            commands = queue.Queue()
            node.serve_commands(commands.put)
            ticket, command = node.send_command(0), commands.get()
            if os.fork() == 0:
                for call in command.reply, lambda: command.reject(""), lambda: node.send_command(0):
                    try:
                        call()
                    except pslite.Error as error:
                        print(error.status)
                del command
                sys.exit()
            assert os.wait()[1] == 0
            command.reply(b"parent")
            print(ticket.wait()[0].body)
        """,
        **job_settings(1, PSLITE_RANK=0),
    ).end()
    assert output.count("FORKED") == 3 and output.endswith("b'parent'\n"), output
