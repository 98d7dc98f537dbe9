"""A `python` for launchers to start, which spares each task the seconds of `import torch`.

    warm_python.py serve SOCKET            imports torch, and waits
    warm_python.py run SOCKET ARGUMENT...  does what `python ARGUMENT...` would

`run` hands its arguments, variables, folder and output to a fork of the server, and ends as that
fork does. The fork ends with it too. Other signals are not passed on: their tests need real Python.
"""

import json
import os
import signal
import socket
import sys
import threading


def run(path, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], [0, 1, 2, os.open(".", os.O_RDONLY)])
        server.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        code = int(server.recv(16))
    if code < 0:
        signal.raise_signal(-code)
    sys.exit(code)


def serve(path):
    import torch.distributed.run  # noqa: F401

    import forked

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(path, family=socket.AF_UNIX) as server:
        while True:
            with server.accept()[0] as client:
                if os.fork() == 0:
                    try:
                        _attend(client, forked.become)
                    finally:
                        os._exit(0)


def _attend(client, become):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, folder = socket.recv_fds(client, 1, 4)[1]
    arguments, environment = json.loads(client.makefile().readline())
    if (pid := os.fork()) == 0:
        os.chdir(folder)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        become(arguments[arguments[0] == "-u" :], environment)

    def end_with_the_client():
        client.recv(1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=end_with_the_client, daemon=True).start()
    client.sendall(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())


if __name__ == "__main__":
    mode, path, *arguments = sys.argv[1:]
    serve(path) if mode == "serve" else run(path, arguments)
