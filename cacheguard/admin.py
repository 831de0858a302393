from django.contrib import admin

from cacheguard.operations.dashboard import install

install(admin.site)
