"""The failure that a worker reports to the gateway."""

from backends.protocol import worker_pb2 as pb


class WorkerError(Exception):
    """A failure the user can act on. It ends one request or one load, never the worker."""

    def __init__(self, code: str, cause: str, remedy: str, param: str = "", retry_after_s: int = 0) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.code = code
        self.cause = cause
        self.remedy = remedy
        self.param = param
        self.retry_after_s = retry_after_s

    def to_proto(self) -> pb.Error:
        return pb.Error(
            code=self.code,
            cause=self.cause,
            remedy=self.remedy,
            param=self.param,
            retry_after_s=self.retry_after_s,
        )
