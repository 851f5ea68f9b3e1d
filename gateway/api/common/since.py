"""The query parameter `since`."""

import math

from gateway.api.common.fields import invalid
from gateway.api.http.context import RequestContext
from gateway.settings.values import duration


def since_s(context: RequestContext) -> float:
    """How far back the caller asks, which is for ever if it does not say."""
    since = context.request.query_params.get("since")
    try:
        return duration(since[:64]) if since else math.inf
    except ValueError:
        raise invalid("since is not a duration", "Give one such as 12h or 7d", param="since") from None
