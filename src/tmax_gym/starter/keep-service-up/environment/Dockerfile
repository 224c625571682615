FROM tmax-gym-starter
WORKDIR /app
COPY server.py service.ini /app/
COPY stock-current.json stock-archived.json /app/data/
