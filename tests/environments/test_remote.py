import contextlib
import copy
import functools
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gin
import grpc
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import Callback, Checkpointer, StepType, UserError, nest
from alf_lite.bin import play, serve_env, train
from alf_lite.data_structures import STORED_FIELDS
from alf_lite.environments import RemoteOptions, create_environment
from alf_lite.environments.remote import wire
from alf_lite.environments.remote.server import EnvironmentServer
from alf_lite.environments.remote.wire import Listener, channel_to
from alf_lite.errors import WorkerError, message_of
from tests.building import Spy, build, collected, metrics_of, quickly, run_python, start_python, trainer_for, world
from tests.listing import Errands

ZERO = torch.zeros(1, dtype=torch.int64)


@pytest.fixture
def serve():
    def start(name="Counter", kwargs=None, port=0, render_mode=None, **options):
        make = functools.partial(world, name, 1, kwargs, render_mode=render_mode)
        server = EnvironmentServer(make, "127.0.0.1", port, RemoteOptions(**options))
        servers.append(server)
        return server

    servers = []
    yield start
    for server in servers:
        with contextlib.suppress(RuntimeError):
            server.close()


def client(*addresses, **options):
    for name, value in {"reconnect_seconds": 0.3, **options}.items():
        gin.bind_parameter(f"RemoteOptions.{name}", value)
    return create_environment(addresses=addresses, seed=3)


def test_a_served_environment_has_the_specs_and_steps_of_a_local_one(serve):
    parts = {
        "a": spaces.Box(-np.inf, 2, (2, 3)),
        "b": spaces.MultiDiscrete([2, 5]),
        "c": spaces.Box(0, 9, (2,), "uint8"),
    }
    kwargs = {"space": spaces.Tuple([spaces.Dict(parts), spaces.Discrete(3, start=-1)])}
    remote = client(*(serve("Echo", copy.deepcopy(kwargs)).address for _ in range(2)))
    local = world("Echo", 2, [kwargs, copy.deepcopy(kwargs)], seed=3)
    assert (remote.observation_spec(), remote.action_spec()) == (local.observation_spec(), local.action_spec())
    assert_close(remote.reset()[STORED_FIELDS], local.reset()[STORED_FIELDS])
    for _ in range(6):
        action = nest.map_structure(lambda spec: spec.sample((2,)), local.action_spec())
        assert_close(remote.step(action)[STORED_FIELDS], local.step(action)[STORED_FIELDS])


def test_training_evaluation_and_play_each_use_their_own_servers(serve):
    training = [serve(kwargs={"length": 2}).address for _ in range(2)]
    evaluation = [serve(kwargs={"length": 5}, render_mode="rgb_array").address]
    Path("remote.gin").write_text(
        f"include 'a2c.gin'\ncreate_environment.addresses = {training}\n"
        f"create_environment.eval_addresses = {evaluation}\n"
        "TrainerConfig.evaluate = True\nTrainerConfig.num_iterations = 2"
    )
    assert train.main(["--conf=remote.gin", "--root_dir=run"]) == 0
    assert (metrics_of()[-1]["return"], metrics_of()[-1]["eval_return"]) == (2, 5)
    assert play.main(["--root_dir=run", "--num_episodes=1", "--record_file=out.mp4"]) == 0
    assert Path("out.mp4").stat().st_size > 0


def test_each_collector_or_learner_gets_its_part_of_the_servers(serve):
    addresses = [serve(kwargs={"step": step}).address for step in (1.0, 2.0)]
    assert create_environment(addresses=addresses, share=(1, 2)).step(ZERO).observation.item() == 2
    with pytest.raises(UserError, match="cannot be shared equally"):
        create_environment(addresses=addresses, share=(0, 3))


def test_a_killed_server_costs_only_its_open_episode(serve):
    with start_python("-m", "alf_lite.bin.serve_env", "--env=tests.worlds:Counter", "--port=0") as process:
        try:
            address = process.stdout.readline().split()[-1]
            assert address.startswith("127.0.0.1:")
            env = client(address, serve(kwargs={"length": 9}).address, reconnect_seconds=60)
            steps = [env.step(ZERO.repeat(2))]
        finally:
            process.kill()
    steps.append(env.step(ZERO.repeat(2)))
    threading.Timer(0.2, serve, kwargs={"port": int(address.split(":")[1])}).start()
    steps += [env.step(ZERO.repeat(2)) for _ in range(2)]
    assert [step.step_type.tolist() for step in steps] == [[1, 1], [2, 1], [0, 1], [1, 1]]
    assert [step.observation.flatten().tolist() for step in steps] == [[1, 1], [1, 2], [0, 3], [1, 4]]
    assert steps[1].discount.tolist() == [1, 1] and steps[1].reward.tolist() == [0, 1]


@pytest.mark.parametrize(("comes_back_as", "cause"), [(None, "has not answered for"), ("Bandit", "observation_space")])
def test_a_server_that_stays_away_or_comes_back_changed_is_an_error(serve, comes_back_as, cause):
    server = serve()
    env = client(server.address, reconnect_seconds=10 if comes_back_as else 0.3)
    env.reset()
    server.close()
    if comes_back_as:
        serve(comes_back_as, port=int(server.address.split(":")[1]))
    assert env.step(ZERO).step_type == StepType.LAST
    with pytest.raises(UserError, match=f"{server.address} .*{cause}"):
        env.step(ZERO)


def test_a_call_past_its_deadline_cuts_the_episode_off(serve):
    server, release = serve(), threading.Event()
    env = client(server.address, deadline_seconds=0.5, reconnect_seconds=60)
    env.reset()
    server._thread.submit(release.wait)
    assert env.step(ZERO).step_type == StepType.LAST
    release.set()
    assert env.step(ZERO).step_type == StepType.FIRST


def test_a_step_that_got_no_answer_is_not_trained_on(serve):
    server = serve()
    algorithm = build(Spy, client(server.address))
    assert collected(algorithm, 1, False).raw.valid.item()
    server.close()
    assert not collected(algorithm, 1, False).raw.valid.item()


def test_only_the_right_token_is_let_in(serve, monkeypatch):
    Path("token").write_bytes(b"\xef\xbb\xbfopen sesame\r\n")
    address = serve(token_file="token").address
    for wrong in ("", "open barley"):
        monkeypatch.setenv("ALF_LITE_TOKEN", wrong)
        with pytest.raises(UserError, match="token is wrong or missing"):
            client(address)
    monkeypatch.setenv("ALF_LITE_TOKEN", "open sesame")
    assert client(address).step(ZERO).reward == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_serves_only_clients_that_use_it(serve):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    address = serve(certificate_file="cert.pem", key_file="key.pem").address
    with pytest.raises(UserError, match="TLS"):
        client(address)
    assert client(address, certificate_file="cert.pem", reconnect_seconds=10).step(ZERO).reward == 1


def test_servers_whose_specs_differ_are_refused(serve):
    other = serve(kwargs={"action_space": spaces.Discrete(3)}).address
    with pytest.raises(UserError, match=f"{other} has the action_space"):
        client(serve().address, other)


@pytest.mark.parametrize(("ours", "theirs"), [(1000, 9000), (4000, 9000), (9000, 4000)])
def test_an_oversized_message_names_the_limit(serve, ours, theirs):
    address = serve("Echo", {"space": spaces.Box(0, 1, (1000,))}, max_message_bytes=theirs).address
    with pytest.raises(UserError, match="max_message_bytes"):
        client(address, max_message_bytes=ours).reset()


def test_an_error_in_the_environment_is_reported(serve):
    with pytest.raises(WorkerError, match="gearbox"):
        client(serve(kwargs={"fault": ("raise", 1)}).address).step(ZERO)


def test_a_second_client_is_refused_until_the_first_has_gone(serve, monkeypatch):
    monkeypatch.setattr("alf_lite.environments.remote.server._HANDOVER_SECONDS", 0.5)
    address = serve().address
    first, second = client(address), client(address)
    first.step(ZERO)
    with pytest.raises(UserError, match="another client is using"):
        second.reset()
    assert first.step(ZERO).observation.item() == 2
    first.close()
    assert second.step(ZERO).observation.item() == 1


def test_only_the_client_that_holds_a_server_may_reset_it(serve, monkeypatch):
    address = serve().address
    with monkeypatch.context() as patch, pytest.raises(UserError, match="call Hold first"):
        patch.setattr("alf_lite.environments.remote.client._Server.hold", lambda self: None)
        client(address).reset()
    assert client(address).step(ZERO).observation.item() == 1


@pytest.mark.parametrize("older", ["client", "server"])
def test_a_peer_of_another_version_gets_one_line(serve, monkeypatch, older):
    with monkeypatch.context() as patch:
        if older == "server":  # It knows nothing of other versions, and leaves their calls to gRPC.
            patch.setattr(Listener, "start", lambda self, service, handlers: self.server.start())
        address = serve().address
    if older == "client":
        monkeypatch.setattr(wire, "SERVICE", "alf_lite.Environment1")
    with pytest.raises(UserError, match=r"different versions of the protocol.*Install the same release") as refusal:
        client(address)
    assert "\n" not in message_of(refusal.value)


def test_a_server_that_stays_away_costs_no_training(serve):
    class Closing(Callback):
        def on_iteration(self, trainer):
            server.close()

    server = serve()
    with pytest.raises(UserError, match="has not answered"):
        trainer_for(lambda: client(server.address), Spy, callbacks=[Closing()]).train(show_progress=False)
    assert Checkpointer("run/train/algorithm").steps() == [1]


@pytest.mark.slow
def test_a_resumed_learner_leaves_the_servers_to_its_collectors(serve):
    params = {"create_environment.addresses": [serve().address], "Collectors.count": 1}
    for iterations in (2, 4):
        quickly(["dqn", "collectors"], None, params=params, num_iterations=iterations, initial_collect_steps=0)
    assert metrics_of()[-1]["iteration"] == 4


@pytest.mark.parametrize(
    "address", ["trainer.invalid:1", "127.0.0.1.invalid:1", "ipv4:127.0.0.1:1,192.0.2.1:1", "dns:///localhost:1"]
)
def test_a_token_never_leaves_this_machine_without_tls(address, monkeypatch):
    monkeypatch.setenv("ALF_LITE_TOKEN", "open sesame")
    monkeypatch.setattr(grpc, "insecure_channel", lambda target, _: target)
    monkeypatch.setattr(Listener, "_bind", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(UserError, match=r"in the clear.*certificate_file"):
        client(address)
    with pytest.raises(UserError, match="needs a token and TLS"):
        Listener("0.0.0.0", 0, RemoteOptions(), 1)
    for own in ("127.0.0.1:1", "localhost:1", "[::1]:1", "unix:socket"):
        assert channel_to(own, RemoteOptions()) == own


def test_serving_beyond_loopback_needs_a_token_and_grpc_names_its_extra(monkeypatch, capsys):
    monkeypatch.delenv("ALF_LITE_TOKEN", raising=False)
    monkeypatch.setattr(Listener, "_bind", lambda *_: pytest.fail("it went on to listen"))
    assert serve_env.main(["--env=CartPole-v1", "--host=0.0.0.0"]) == 2
    assert "needs a token" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "grpc", None)
    assert serve_env.main(["--env=CartPole-v1"]) == 2
    assert "pip install '.[remote]'" in capsys.readouterr().err


def test_lists_graphs_and_strings_are_served_with_the_servers_lengths():
    def served(**options):
        make = functools.partial(create_environment, Errands, env_kwargs={"long_from": 1}, **options)
        return stack.enter_context(contextlib.closing(EnvironmentServer(make, "127.0.0.1", 0, RemoteOptions()))).address

    with contextlib.ExitStack() as stack:
        short, long = served(), served(padded_lengths={"observation.jobs": 20})
        local = create_environment(Errands, env_kwargs={"long_from": 1}, padded_lengths={"observation.jobs": 20})
        with contextlib.closing(client(long)) as remote:
            assert remote.observation_spec() == local.observation_spec()
            assert_close(remote.step(ZERO).observation, local.step(ZERO).observation)
            assert isinstance(remote.gym_spaces[0]["map"], spaces.Graph)
        with contextlib.closing(client(short)) as remote, pytest.raises(UserError, match="Start each server with"):
            remote.step(ZERO)
        with pytest.raises(UserError, match="other padded_lengths"):
            client(short, long)


def test_a_process_that_serves_can_start_a_program_as_recording_a_video_does(monkeypatch):
    """gRPC's threads in the forked child would end it now and then."""
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT")
    program = """
import os, subprocess
from concurrent.futures import ThreadPoolExecutor
from alf_lite.environments.remote.wire import import_grpc
server = import_grpc().server(ThreadPoolExecutor(1))
channel = import_grpc().insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
subprocess.run(["true"], preexec_fn=lambda: os.write(1, b"threads: %d." % len(os.listdir("/proc/self/task"))))
"""
    assert "threads: 1." in run_python("-c", program)
