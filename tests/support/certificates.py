"""Certificates for tests, made by the openssl command."""

import subprocess


def certificate(folder, name="server", issuer=None, names="DNS:localhost,IP:127.0.0.1"):
    """The paths of a new certificate and its key. It is self-signed unless `issuer` is such a pair."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += [
        "-subj",
        f"/CN={name}",
        "-addext",
        f"subjectAltName={names}",
        "-out",
        files[0],
        "-keyout",
        files[1],
    ]
    if issuer:
        command += ["-CA", issuer[0], "-CAkey", issuer[1], "-addext", "basicConstraints=CA:false"]
    else:
        command += ["-addext", "keyUsage=keyCertSign,digitalSignature"]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    return files
