import asyncio
import sys

from gateway.gallery.install.children import child


async def output_of(command):
    async with child(command) as (process, _):
        return (await process.stdout.read()).decode()


def test_no_secret_is_passed_to_the_converter(monkeypatch):
    names = "HF_TOKEN HF_TOKEN2 AWS_ACCESS_KEY_ID GITHUB_PAT SSH_PRIVATE_KEY DB_PASSWORDS OPENAI_API_KEY2"
    for name in names.split():
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:hush@db/app")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "plain")
    script = "import os; print([k for k, v in os.environ.items() if 'hush' in v or v == 'plain'])"
    assert asyncio.run(output_of([sys.executable, "-c", script])) == "['TOKENIZERS_PARALLELISM']\n"
