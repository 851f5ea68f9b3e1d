from backends.protocol import worker_pb2 as pb
from gateway.api.audio import transcripts

SEGMENTS = [
    pb.Segment(start_s=0, end_s=59.9996, text=" a <b>\n\n--> c"),
    pb.Segment(start_s=60, end_s=61, text=" "),
    pb.Segment(start_s=3661.5, end_s=3662, text="d"),
]


def test_text_stays_text_in_subtitles():
    assert transcripts.srt(SEGMENTS) == (
        "1\n00:00:00,000 --> 00:01:00,000\na <b> → c\n\n2\n01:01:01,500 --> 01:01:02,000\nd\n\n"
    )
    assert transcripts.vtt(SEGMENTS) == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na &lt;b&gt; --&gt; c\n\n"
        "01:01:01.500 --> 01:01:02.000\nd\n\n"
    )
    assert transcripts.lrc(SEGMENTS) == "[00:00.00]a <b> --> c\n[61:01.50]d\n"


def test_segments_are_joined_by_a_space_only_where_the_script_has_spaces():
    texts = [" One.", " Two.", "Three", "", "你好", "世界"]
    assert transcripts.plain([pb.Segment(text=text) for text in texts]) == "One. Two. Three你好世界"
