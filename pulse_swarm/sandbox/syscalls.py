"""The system calls that confined code may make on Linux, as a seccomp filter. All others fail with EPERM.

Landlock guards the content of files. This guards the rest, also on kernels whose Landlock knows nothing else.
"""

import ctypes
import errno
import os
import socket
import struct
import tempfile
import termios
from collections.abc import Iterator
from contextlib import suppress
from fcntl import F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFD, F_SETFL, F_SETLK, F_SETLKW

_ALLOWED = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close close_range dup dup2 dup3
    sendfile fsync fdatasync ftruncate flock fadvise64 pipe pipe2 eventfd2 creat
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 symlink symlinkat umask
    brk mmap mremap munmap mprotect madvise msync mincore mbind get_mempolicy membarrier
    futex set_robust_list set_tid_address rseq arch_prctl exit exit_group restart_syscall wait4 waitid
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack
    alarm pause getitimer setitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    recvfrom recvmsg shutdown getsockname getpeername getsockopt
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getresuid getresgid getgroups
    uname sysinfo getrandom getrusage getrlimit getpriority getcpu sched_yield sched_getaffinity sched_getparam
    sched_getscheduler sched_get_priority_min sched_get_priority_max
"""
_FOR_REWARD_CODE = "execve fork vfork setsockopt"
_SIGNALS = "kill tkill tgkill"
# These succeed and do nothing. Landlock would let modes and times be changed on any of the user's files, and the
# process group is what gets measured and killed.
_IGNORED = "chmod fchmod fchmodat setsid setpgid"
_ABSENT = "clone3 openat2 copy_file_range"  # the C library then falls back to calls whose arguments a filter can read
_NO_ATTRIBUTES = "listxattr llistxattr flistxattr"

_CLONE_THREAD, _CLONE_NAMESPACES, _CLONE_PARENT = 0x10000, 0x7E020080, 0x8000
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_GET_NAME, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 15, 16, 22, 38
_SECCOMP_MODE_FILTER, _CAPABILITY_VERSION, _INSTRUCTION_BYTES, _WHOLE = 2, 0x20080522, 8, 2**64 - 1
_SOCKET_TYPE = 0xF

_libc = ctypes.CDLL(None, use_errno=True)

_Test = tuple[int, int, int]
"""An argument's number, a mask, and what the masked argument must be."""


def compile_filter(*, is_program: bool, scopes_signals: bool) -> bytes:
    """Returns the filter as BPF. Signals are allowed only if Landlock keeps them within the sandbox."""
    import pyseccomp as seccomp  # it raises `RuntimeError` without libseccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    with suppress(OSError):  # before libseccomp 2.5. As a binary tree, the filter takes the kernel less time to load
        rules.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)
    allowed = f"{_ALLOWED} {_FOR_REWARD_CODE * (not is_program)} {_SIGNALS * scopes_signals}"
    for action, names in (
        (seccomp.ALLOW, allowed),
        (seccomp.ERRNO(0), _IGNORED),
        (seccomp.ERRNO(errno.ENOSYS), _ABSENT),
        (seccomp.ERRNO(errno.EOPNOTSUPP), _NO_ATTRIBUTES),
    ):
        for name in names.split():
            rules.add_rule(action, name)
    rules.add_rule(seccomp.ERRNO(0), "utimensat", seccomp.Arg(2, seccomp.NE, 0))  # `touch` needs the other kind to fail
    for name, *tests in _conditions(is_program):
        rules.add_rule(
            seccomp.ALLOW, name, *(seccomp.Arg(n, seccomp.MASKED_EQ, mask, value) for n, mask, value in tests)
        )
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def load_filter(code: bytes) -> None:
    """Gives up root's capabilities, if this process has any, and applies the filter to it and its descendants."""
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // _INSTRUCTION_BYTES, ctypes.addressof(buffer))
    _check(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _check(_libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0))


def signal_at_parents_death(number: int) -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0))


def _conditions(is_program: bool) -> Iterator[tuple[str, *tuple[_Test, ...]]]:
    """Yields the calls that are allowed only with certain arguments."""

    def one_of(name: str, argument: int, *values: int) -> Iterator[tuple[str, _Test]]:
        return ((name, (argument, 0xFFFFFFFF, value)) for value in values)

    for name, flags in (("open", 1), ("openat", 2)):  # before Linux 6.2, O_TRUNC needs only the right to read
        yield name, (flags, os.O_TRUNC, 0)
        yield from ((name, (flags, os.O_ACCMODE, mode)) for mode in (os.O_WRONLY, os.O_RDWR))
    yield from one_of("fcntl", 1, F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_SETLK, F_SETLKW)
    yield from one_of("ioctl", 1, termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.FIONCLEX, termios.TCGETS)
    yield from one_of("prctl", 0, _PR_SET_NAME, _PR_GET_NAME)
    yield from one_of("prlimit64", 0, 0)
    yield from one_of("sched_setaffinity", 0, 0)
    yield "socketpair", (0, _WHOLE, socket.AF_UNIX), (1, _SOCKET_TYPE, socket.SOCK_STREAM)  # datagrams name any address
    yield "sendto", (4, _WHOLE, 0)
    if is_program:
        yield "clone", (0, _CLONE_THREAD | _CLONE_NAMESPACES, _CLONE_THREAD)
        return
    yield "clone", (0, _CLONE_NAMESPACES | _CLONE_PARENT, 0)
    yield "sendmsg", (2, socket.MSG_FASTOPEN, 0)
    for family in (socket.AF_INET, socket.AF_INET6):  # which only the sandbox server can connect
        for protocol in (0, socket.IPPROTO_TCP):
            yield "socket", (0, _WHOLE, family), (1, _SOCKET_TYPE, socket.SOCK_STREAM), (2, _WHOLE, protocol)


def _check(result: int) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
