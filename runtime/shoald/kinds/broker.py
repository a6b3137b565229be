"""The fields by which both the `mqtt` capture and the `mqtt` action reach a broker."""

import ssl
from inspect import get_annotations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar, cast

from msgspec import Meta, Struct, defstruct

from shoal.errors import ShoalError
from shoald.fields import ConfigError
from shoald.needs import Needs

if TYPE_CHECKING:
    from paho.mqtt.client import Client

Kind = TypeVar("Kind", bound=Struct)


class Broker:
    """How an `mqtt` capture or action reaches its broker."""

    __slots__ = ()

    host: str = "localhost"
    """The broker's name or address."""
    port: Annotated[int, Meta(ge=1, le=65_535)] | None = None
    """The broker's port. Default: 1883, or 8883 with `tls`."""
    client_id: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    """The name by which the broker knows this client, which no other may use. Default: chosen.

    A capture makes its own from the names of the host, the daemon and itself, and from `topics`.
    A dry run adds `-dry-run` to one that you give. For an action, the broker chooses.
    """
    username: str | None = None
    """The user to log in as."""
    password: str | None = None
    """That user's password; write it as `"${VAR}"`."""
    tls: bool = False
    """Encrypt, and verify the broker."""
    ca_file: Path | None = None
    """The certificates to trust. Default: the system's."""
    cert_file: Path | None = None
    """A client certificate, in PEM."""
    key_file: Path | None = None
    """Its key, in PEM with no password. Default: in `cert_file`."""

    @property
    def broker_port(self) -> int:
        return self.port or (8883 if self.tls else 1883)

    def check(self) -> None:
        if not self.host or "/" in self.host or self.host.count(":") == 1:
            raise ConfigError("host", "is a bare name or address; `port` and `tls` go apart")
        if self.password is not None and self.username is None:
            raise ConfigError("password", "needs a username")
        if self.key_file is not None and self.cert_file is None:
            raise ConfigError("key_file", "needs a cert_file")
        for field in "ca_file", "cert_file":
            if getattr(self, field) is not None and not self.tls:
                raise ConfigError(field, "needs tls = true")

    def needs(self, directory: Path) -> Needs:
        files = [file for file in (self.ca_file, self.cert_file, self.key_file) if file]
        return Needs(extras={"mqtt": "paho.mqtt.client"}, reads=files)

    def set_credentials(self, client: "Client") -> None:
        """Give `client` its password and certificates."""
        if self.username is not None:
            client.username_pw_set(self.username, self.password)
        if not self.tls:
            return
        files = str(self.ca_file)
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file is not None:
                files = " with ".join(str(file) for file in (self.cert_file, self.key_file) if file)
                # With no password at all, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except ssl.SSLError:
            why = "expected PEM, and a key with no password"
            raise ShoalError(f"cannot use {files}: {why}") from None
        except OSError as error:
            raise ShoalError(f"cannot use {files}: {error.strerror}") from None
        client.tls_set_context(context)


def with_broker_fields(kind: type[Kind]) -> type[Kind]:
    """Make Broker's attributes fields of `kind`, since a struct inherits those of one base only."""
    fields = [(name, hint, getattr(Broker, name)) for name, hint in get_annotations(Broker).items()]
    extended = defstruct(
        kind.__name__,
        fields,
        bases=(kind,),
        module=kind.__module__,
        namespace={"__doc__": kind.__doc__},
        kw_only=True,
    )
    return cast(type[Kind], extended)
