import os

# With --preload, Django itself needs this before it opens a connection.
if "GEVENT" in os.environ:
    from gevent import monkey

    monkey.patch_all()

from django.core.wsgi import get_wsgi_application

from tests.hosts.site.work import warm_up

application = get_wsgi_application()
warm_up()
